package saferepr.host;

import com.intellij.execution.configurations.RunProfile;
import com.intellij.openapi.project.Project;
import com.intellij.xdebugger.XDebugSession;
import com.intellij.xdebugger.XDebugSessionListener;
import com.intellij.xdebugger.XSourcePosition;
import com.intellij.xdebugger.evaluation.XDebuggerEvaluator;
import com.intellij.xdebugger.frame.XStackFrame;
import java.io.File;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;

/** A debug session, whose events the test passes on from the real debugger. */
final class Session implements XDebugSession {
    private final String id;
    private final RunProfile profile;
    private final Evaluations evaluations;
    private final List<XDebugSessionListener> listeners = new CopyOnWriteArrayList<>();
    private volatile XStackFrame frame;

    Session(String id, RunProfile profile, Evaluations evaluations) {
        this.id = id;
        this.profile = profile;
        this.evaluations = evaluations;
    }

    void pause(String frameId, String file) {
        frame = frameOf(frameId, file);
        listeners.forEach(XDebugSessionListener::sessionPaused);
    }

    void select(String frameId, String file) {
        frame = frameOf(frameId, file);
        listeners.forEach(XDebugSessionListener::stackFrameChanged);
    }

    void resume() {
        frame = null;
        listeners.forEach(XDebugSessionListener::sessionResumed);
    }

    void stop() {
        frame = null;
        listeners.forEach(XDebugSessionListener::sessionStopped);
    }

    @Override
    public void addSessionListener(XDebugSessionListener listener) {
        listeners.add(listener);
    }

    @Override
    public XStackFrame getCurrentStackFrame() {
        return frame;
    }

    @Override
    public Project getProject() {
        return Host.PROJECT;
    }

    @Override
    public RunProfile getRunProfile() {
        return profile;
    }

    @Override
    public boolean isSuspended() {
        return frame != null;
    }

    @Override
    public void rebuildViews() {
        Wire.send("rebuilt", id);
    }

    private XStackFrame frameOf(String frameId, String file) {
        return new XStackFrame() {
            @Override
            public XSourcePosition getSourcePosition() {
                return () -> new LocalFile(new File(file));
            }

            @Override
            public XDebuggerEvaluator getEvaluator() {
                return new XDebuggerEvaluator() {
                    @Override
                    public void evaluate(String expression, XEvaluationCallback callback, XSourcePosition at) {
                        evaluations.begin(id, frameId, expression, callback);
                    }
                };
            }
        };
    }
}
