package saferepr.pycharm;

import com.intellij.xdebugger.XDebugProcess;
import com.intellij.xdebugger.XDebuggerManagerListener;

/** Puts a watch on each new debug session. */
public final class SessionStarts implements XDebuggerManagerListener {
    @Override
    public void processStarted(XDebugProcess process) {
        SessionWatch.attachTo(process.getSession());
    }
}
