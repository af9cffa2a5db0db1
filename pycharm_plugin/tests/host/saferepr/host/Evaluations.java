package saferepr.host;

import com.intellij.xdebugger.evaluation.XDebuggerEvaluator.XEvaluationCallback;
import com.intellij.xdebugger.frame.XValue;
import com.intellij.xdebugger.frame.XValueNode;
import com.intellij.xdebugger.frame.XValuePlace;
import com.intellij.xdebugger.frame.presentation.XValuePresentation;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicInteger;

/** Passes expressions to the real debugger, through the test, and presents what comes back. */
final class Evaluations {
    /** PyDebugValue.MAX_VALUE. */
    private static final int MAX_VALUE = 256;

    private final IdeThreads threads;
    private final AtomicInteger count = new AtomicInteger();
    private final Map<String, XEvaluationCallback> waiting = new ConcurrentHashMap<>();

    Evaluations(IdeThreads threads) {
        this.threads = threads;
    }

    void begin(String session, String frame, String expression, XEvaluationCallback callback) {
        threads.require(false, "evaluating");
        String id = String.valueOf(count.incrementAndGet());
        waiting.put(id, callback);
        Wire.send("evaluate", id, session, frame, expression);
    }

    /** The form is error, or one of a node's two ways to be given text: plain or rendered. */
    void end(String id, String form, String text) {
        XEvaluationCallback callback = waiting.remove(id);
        String cut = text.substring(0, Math.min(text.length(), MAX_VALUE));
        threads.executeOnPooledThread(() -> {
            if ("error".equals(form)) {
                callback.errorOccurred(text);
                return;
            }
            callback.evaluated(new XValue() {
                @Override
                public void computePresentation(XValueNode node, XValuePlace place) {
                    if ("plain".equals(form)) {
                        node.setPresentation(null, "str", cut, false);
                    } else {
                        node.setPresentation(null, rendered(cut), false);
                    }
                }
            });
        });
    }

    private static XValuePresentation rendered(String text) {
        return new XValuePresentation() {
            @Override
            public void renderValue(XValueTextRenderer renderer) {
                renderer.renderValue(text);
            }
        };
    }
}
