package saferepr.pycharm;

import com.intellij.openapi.progress.ProgressIndicator;
import com.intellij.openapi.progress.Task;
import com.intellij.xdebugger.frame.XStackFrame;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.locks.LockSupport;

/** One replay, from the click to its outcome, with progress in the status bar. */
final class ReplayTask extends Task.Backgroundable {
    static final String TITLE = "Replay on CPU";

    private static final long POLL_NANOS = TimeUnit.MILLISECONDS.toNanos(400);

    private final SessionWatch watch;
    private final Pause pause;
    private final XStackFrame frame;
    private final boolean inNewSession;

    ReplayTask(SessionWatch watch, Pause pause, XStackFrame frame, boolean inNewSession) {
        super(watch.session().getProject(), "Replaying on the CPU", true);
        this.watch = watch;
        this.pause = pause;
        this.frame = frame;
        this.inNewSession = inNewSession;
    }

    @Override
    public void run(ProgressIndicator indicator) {
        try {
            Debuggee debuggee = Debuggee.reach(pause, frame);
            if (inNewSession || needsNewSession(debuggee, indicator)) {
                SecondSession.start(watch.session(), debuggee.ask("save"));
            }
        } catch (PauseEnded ended) {
            // With pydevd this is how success looks: the replay's own stop has taken the session.
        } catch (Failure failure) {
            watch.notices().warn(TITLE, failure.getMessage());
        }
    }

    @Override
    public void onFinished() {
        watch.replayEnded();
    }

    /** Replays in a child process, and says whether that missed its stop for lack of a debugger. */
    private boolean needsNewSession(Debuggee debuggee, ProgressIndicator indicator)
            throws Failure, PauseEnded {
        int replay = debuggee.ask("replay").number("replay");
        while (!indicator.isCanceled()) {
            Answer progress = debuggee.ask("progress", replay);
            if (!"running".equals(progress.text("outcome"))) {
                if (progress.flag("stops") && !progress.flag("attached")) {
                    return true;
                }
                if (!progress.flag("attached")) {
                    watch.replays().showOutcome(progress);
                }
                return false;
            }
            LockSupport.parkNanos(POLL_NANOS);
        }
        debuggee.ask("cancel", replay);
        // A child that waits for a debugger that never takes it looks just like a slow one.
        watch.notices().inform(TITLE, "The replay was cancelled.",
            new Link("Replay in a New Session", () -> watch.replay(true)));
        return false;
    }
}
