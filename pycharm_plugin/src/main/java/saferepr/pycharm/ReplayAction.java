package saferepr.pycharm;

import com.intellij.openapi.actionSystem.ActionUpdateThread;
import com.intellij.openapi.actionSystem.AnAction;
import com.intellij.openapi.actionSystem.AnActionEvent;
import com.intellij.openapi.project.DumbAware;
import com.intellij.openapi.project.Project;
import com.intellij.xdebugger.XDebugSession;
import com.intellij.xdebugger.XDebuggerManager;

/** Replay on CPU, in the debug toolbar and the frames menu of programs that use torch. */
public final class ReplayAction extends AnAction implements DumbAware {
    @Override
    public ActionUpdateThread getActionUpdateThread() {
        return ActionUpdateThread.BGT;
    }

    @Override
    public void update(AnActionEvent event) {
        SessionWatch watch = watchOf(event);
        boolean visible = watch != null && watch.usesTorch();
        event.getPresentation().setVisible(visible);
        event.getPresentation().setEnabled(visible && watch.canReplay());
    }

    @Override
    public void actionPerformed(AnActionEvent event) {
        SessionWatch watch = watchOf(event);
        if (watch != null) {
            watch.replay(false);
        }
    }

    private static SessionWatch watchOf(AnActionEvent event) {
        XDebugSession session = event.getData(XDebugSession.DATA_KEY);
        Project project = event.getProject();
        if (session == null && project != null) {
            session = XDebuggerManager.getInstance(project).getCurrentSession();
        }
        return SessionWatch.of(session);
    }
}
