package saferepr.pycharm;

import com.intellij.openapi.editor.colors.TextAttributesKey;
import com.intellij.xdebugger.evaluation.XDebuggerEvaluator;
import com.intellij.xdebugger.frame.XFullValueEvaluator;
import com.intellij.xdebugger.frame.XValue;
import com.intellij.xdebugger.frame.XValueNode;
import com.intellij.xdebugger.frame.XValuePlace;
import com.intellij.xdebugger.frame.presentation.XValuePresentation;
import java.util.concurrent.CompletableFuture;
import javax.swing.Icon;

/** Gets an evaluation's text by posing as a tree node, the only way that both backends share. */
final class ValueText implements XDebuggerEvaluator.XEvaluationCallback, XValueNode {
    private final CompletableFuture<String> text;

    ValueText(CompletableFuture<String> text) {
        this.text = text;
    }

    @Override
    public void evaluated(XValue value) {
        value.computePresentation(this, XValuePlace.TREE);
    }

    @Override
    public void errorOccurred(String message) {
        text.completeExceptionally(new Failure(message));
    }

    @Override
    public void setPresentation(Icon icon, String type, String value, boolean hasChildren) {
        text.complete(value);
    }

    @Override
    public void setPresentation(Icon icon, XValuePresentation presentation, boolean hasChildren) {
        Pieces pieces = new Pieces();
        presentation.renderValue(pieces);
        text.complete(pieces.joined.toString());
    }

    @Override
    public void setFullValueEvaluator(XFullValueEvaluator evaluator) {
        // Answers come in pages that are never cut.
    }

    private static final class Pieces implements XValuePresentation.XValueTextRenderer {
        private final StringBuilder joined = new StringBuilder();

        @Override
        public void renderValue(String value) {
            joined.append(value);
        }

        @Override
        public void renderValue(String value, TextAttributesKey key) {
            joined.append(value);
        }

        @Override
        public void renderStringValue(String value) {
            joined.append(value);
        }

        @Override
        public void renderStringValue(String value, String highlighted, int maxLength) {
            joined.append(value);
        }

        @Override
        public void renderNumericValue(String value) {
            joined.append(value);
        }

        @Override
        public void renderKeywordValue(String value) {
            joined.append(value);
        }

        @Override
        public void renderSpecialSymbol(String symbol) {
            joined.append(symbol);
        }

        @Override
        public void renderError(String error) {
            joined.append(error);
        }

        @Override
        public void renderComment(String comment) {
            // A comment is about the value, and no part of it.
        }
    }
}
