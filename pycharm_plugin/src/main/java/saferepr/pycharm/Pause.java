package saferepr.pycharm;

import com.intellij.xdebugger.evaluation.XDebuggerEvaluator;
import com.intellij.xdebugger.frame.XStackFrame;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;

/** One stop of a session. Evaluations wait for the debugger, but never past the stop's end. */
final class Pause {
    /** Saving a large model's tensors is one evaluation. */
    private static final int TIMEOUT_MINUTES = 5;

    private final Set<CompletableFuture<String>> waiting = ConcurrentHashMap.newKeySet();
    private volatile boolean ended;

    void end() {
        ended = true;
        waiting.forEach(text -> text.complete(""));
    }

    /** Blocks, so never on the UI thread. Gives the value as the debugger would show it. */
    String evaluate(XStackFrame frame, String expression) throws Failure, PauseEnded {
        CompletableFuture<String> text = new CompletableFuture<>();
        waiting.add(text);
        try {
            requireOpen();
            XDebuggerEvaluator evaluator = frame.getEvaluator();
            if (evaluator == null) {
                throw new Failure("The debugger cannot evaluate anything in this frame.");
            }
            evaluator.evaluate(expression, new ValueText(text), null);
            String shown = text.get(TIMEOUT_MINUTES, TimeUnit.MINUTES);
            requireOpen();
            return shown;
        } catch (ExecutionException error) {
            requireOpen();
            throw new Failure("The debugger said: " + error.getCause().getMessage());
        } catch (TimeoutException error) {
            throw new Failure("The debugger gave no answer in " + TIMEOUT_MINUTES + " minutes.");
        } catch (InterruptedException interrupted) {
            Thread.currentThread().interrupt();
            throw new PauseEnded();
        } finally {
            waiting.remove(text);
        }
    }

    private void requireOpen() throws PauseEnded {
        if (ended) {
            throw new PauseEnded();
        }
    }
}
