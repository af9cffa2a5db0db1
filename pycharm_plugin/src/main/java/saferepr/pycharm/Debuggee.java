package saferepr.pycharm;

import com.intellij.xdebugger.frame.XStackFrame;
import java.util.regex.MatchResult;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** A paused Python process, and the saferepr in it. Blocks, so never on the UI thread. */
final class Debuggee {
    /** Searched for, since each backend has its own way to quote a string. */
    private static final Pattern REPLY = Pattern.compile("(\\d{1,10}):([A-Za-z0-9+/=]+)");

    private final Pause pause;
    private final XStackFrame frame;
    private final long process;
    /** A word from arrival.py. */
    private final String state;

    private Debuggee(Pause pause, XStackFrame frame, long process, String state) {
        this.pause = pause;
        this.frame = frame;
        this.process = process;
        this.state = state;
    }

    /** Brings saferepr into the process, if it uses torch and can have it. */
    static Debuggee reach(Pause pause, XStackFrame frame) throws Failure, PauseEnded {
        MatchResult reply = reply(pause, frame, Expressions.arrive());
        Debuggee debuggee = new Debuggee(pause, frame, Long.parseLong(reply.group(1)), reply.group(2));
        if (debuggee.hasSaferepr()) {
            debuggee.ask("start");
        }
        return debuggee;
    }

    boolean usesTorch() {
        return !Expressions.NO_TORCH.equals(state);
    }

    boolean hasSaferepr() {
        return isNew() || "known".equals(state);
    }

    boolean isReplay() {
        return "replay".equals(state);
    }

    long process() {
        return process;
    }

    boolean isNew() {
        return "new".equals(state);
    }

    /** A request of saferepr/_hosts/editor.py. */
    Answer ask(String request, long... numbers) throws Failure, PauseEnded {
        if (!hasSaferepr()) {
            throw new Failure(obstacle());
        }
        return send(request, numbers);
    }

    /** The one request that a replay's own process takes. */
    Answer outcome() throws Failure, PauseEnded {
        return send("outcome");
    }

    private Answer send(String request, long... numbers) throws Failure, PauseEnded {
        // Python keeps the pages of its last answer only.
        synchronized (pause) {
            MatchResult first = reply(pause, frame, Expressions.ask(process, request, numbers));
            StringBuilder pages = new StringBuilder(first.group(2));
            for (int page = 1; page < Long.parseLong(first.group(1)); page++) {
                pages.append(reply(pause, frame, Expressions.page(process, page)).group(2));
            }
            return Answer.decode(pages.toString());
        }
    }

    /** Whether the interpreter has a saferepr of another release than the plugin's. */
    boolean isMisfit() {
        return "behind".equals(state) || "ahead".equals(state);
    }

    String obstacle() {
        return switch (state) {
            case "old" -> "saferepr needs Python 3.10 or later.";
            case "off" -> "saferepr is off in this process: SAFEREPR is set to off.";
            case "replay" -> "This process is already a replay.";
            case "remote" -> "This interpreter cannot see the plugin's copy of saferepr. "
                + "Install saferepr in it.";
            case "behind" -> "saferepr in this interpreter is older than the plugin. "
                + "Upgrade saferepr in this interpreter.";
            case "ahead" -> "saferepr in this interpreter is newer than the plugin. Upgrade the plugin.";
            default -> "This process has not imported torch.";
        };
    }

    private static MatchResult reply(Pause pause, XStackFrame frame, String expression)
            throws Failure, PauseEnded {
        String shown = pause.evaluate(frame, expression);
        Matcher reply = REPLY.matcher(shown);
        if (!reply.find()) {
            throw new Failure("The debugger's answer is not saferepr's: " + shown);
        }
        if (Expressions.ELSEWHERE.equals(reply.group())) {
            throw new PauseEnded();
        }
        return reply.toMatchResult();
    }
}
