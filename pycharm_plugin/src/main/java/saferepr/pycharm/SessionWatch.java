package saferepr.pycharm;

import com.intellij.xdebugger.XDebugSession;
import com.intellij.xdebugger.XDebugSessionListener;
import com.intellij.xdebugger.XSourcePosition;
import com.intellij.xdebugger.frame.XStackFrame;
import com.jetbrains.python.run.AbstractPythonRunConfiguration;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicReference;
import java.util.logging.Level;
import java.util.logging.Logger;

/** Follows one debug session: at each pause it brings saferepr in and asks about a fault. */
final class SessionWatch implements XDebugSessionListener {
    private static final Logger LOG = Logger.getLogger(SessionWatch.class.getName());
    private static final Map<XDebugSession, SessionWatch> WATCHES = new ConcurrentHashMap<>();

    private final XDebugSession session;
    private final Notices notices;
    private final FaultNotices faults;
    private final ReplayNotices replays;
    private final AtomicReference<Pause> pause = new AtomicReference<>();
    private final AtomicReference<Pause> examined = new AtomicReference<>();
    private final AtomicBoolean replaying = new AtomicBoolean();
    private final AtomicBoolean toldOfMisfit = new AtomicBoolean();
    private volatile boolean usesTorch;

    private SessionWatch(XDebugSession session) {
        this.session = session;
        notices = new Notices(session.getProject());
        faults = new FaultNotices(session.getProject(), notices, () -> replay(false));
        replays = new ReplayNotices(notices);
    }

    static void attachTo(XDebugSession session) {
        SessionWatch watch = new SessionWatch(session);
        WATCHES.put(session, watch);
        session.addSessionListener(watch);
    }

    /** Null for no session, and for one that has ended or began before the plugin was loaded. */
    static SessionWatch of(XDebugSession session) {
        return session == null ? null : WATCHES.get(session);
    }

    boolean usesTorch() {
        return usesTorch;
    }

    boolean canReplay() {
        return session.isSuspended() && !replaying.get();
    }

    void replay(boolean inNewSession) {
        Pause now = pause.get();
        XStackFrame frame = session.getCurrentStackFrame();
        if (now == null || frame == null) {
            notices.warn(ReplayTask.TITLE, "Pause the program and select a frame first.");
        } else if (replaying.compareAndSet(false, true)) {
            new ReplayTask(this, now, frame, inNewSession).queue();
        }
    }

    void replayEnded() {
        replaying.set(false);
    }

    XDebugSession session() {
        return session;
    }

    Notices notices() {
        return notices;
    }

    ReplayNotices replays() {
        return replays;
    }

    @Override
    public void sessionPaused() {
        changePause(new Pause());
        stackFrameChanged();
    }

    /** A backend may report the pause before it has a frame. */
    @Override
    public void stackFrameChanged() {
        Pause now = pause.get();
        XStackFrame frame = session.getCurrentStackFrame();
        if (now != null && frame != null && examined.getAndSet(now) != now) {
            Threads.inBackground(() -> examine(now, frame));
        }
    }

    @Override
    public void sessionResumed() {
        changePause(null);
    }

    @Override
    public void sessionStopped() {
        changePause(null);
        WATCHES.remove(session);
        notices.expire();
        SecondSession.ended(session.getRunProfile());
    }

    private void changePause(Pause next) {
        Pause previous = pause.getAndSet(next);
        if (previous != null) {
            previous.end();
        }
    }

    private void examine(Pause now, XStackFrame frame) {
        if (!isPython(frame)) {
            return;
        }
        try {
            Debuggee debuggee = Debuggee.reach(now, frame);
            usesTorch |= debuggee.usesTorch();
            if (debuggee.isReplay()) {
                replays.showAtStop(debuggee.process(), debuggee.outcome());
            }
            if (debuggee.isMisfit() && toldOfMisfit.compareAndSet(false, true)) {
                notices.warn("saferepr", debuggee.obstacle());
            }
            if (!debuggee.hasSaferepr()) {
                return;
            }
            if (debuggee.isNew()) {
                // The Variables view may have been filled before saferepr was there.
                Threads.onUi(session.getProject(), session::rebuildViews);
            }
            faults.show(debuggee.ask("status"));
        } catch (PauseEnded ended) {
            LOG.fine("The program went on before saferepr had answered");
        } catch (Failure failure) {
            LOG.log(Level.INFO, "saferepr could not examine a pause", failure);
        }
    }

    /** Attached processes and Python Debug Server have other profiles, so the file counts too. */
    private boolean isPython(XStackFrame frame) {
        if (session.getRunProfile() instanceof AbstractPythonRunConfiguration<?>) {
            return true;
        }
        XSourcePosition position = frame.getSourcePosition();
        return position != null && position.getFile().getName().endsWith(".py");
    }
}
