package saferepr.pycharm;

import com.intellij.openapi.application.PathManager;
import java.io.IOException;
import java.io.InputStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;

/**
 * All the Python that the plugin evaluates. Each expression gives {@code number:word}, and uses no
 * name but {@code __import__}: programs have their own {@code eval}, {@code bytes} and {@code sys}.
 */
final class Expressions {
    static final String NO_TORCH = "notorch";
    /** The whole answer of a process other than the one that was asked. */
    static final String ELSEWHERE = "0:elsewhere";

    /** PyCharm cuts a value at 256 characters. */
    private static final int PAGE_SIZE = 200;
    private static final String API = "__import__('saferepr._hosts.editor', fromlist=['_'])";

    private Expressions() {
    }

    /** In a program without torch, nothing runs but the test for it. */
    static String arrive() throws Failure {
        return "'0:" + NO_TORCH + "' if 'torch' not in __import__('sys').modules else (lambda scope: "
            + "__import__('builtins').__dict__['exec'](" + literal(arrivalSource()) + ", scope) "
            + "or scope['arrive'](" + literal(bundle()) + "))({})";
    }

    static String ask(long process, String request, long... numbers) {
        StringBuilder call = new StringBuilder(".ask(" + literal(request));
        for (long number : numbers) {
            call.append(", ").append(number);
        }
        return onlyIn(process, API + call + ", page_size=" + PAGE_SIZE + ")");
    }

    static String page(long process, int number) {
        return onlyIn(process, API + ".page(" + number + ")");
    }

    /** With pydevd, children join the session, and any frame's evaluator uses the selected one. */
    private static String onlyIn(long process, String expression) {
        return expression + " if __import__('os').getpid() == " + process
            + " else '" + ELSEWHERE + "'";
    }

    /** Escapes all but letters, digits and spaces, so that no protocol on the way sees syntax. */
    private static String literal(String text) {
        StringBuilder escaped = new StringBuilder("'");
        text.codePoints().forEach(point -> {
            if (point < 128 && (point == ' ' || Character.isLetterOrDigit(point))) {
                escaped.append((char) point);
            } else {
                escaped.append(String.format(point < 256 ? "\\x%02x" : "\\U%08x", point));
            }
        });
        return escaped.append('\'').toString();
    }

    private static String bundle() throws Failure {
        String jar = PathManager.getJarPathForClass(Expressions.class);
        if (jar == null) {
            throw damaged();
        }
        return Path.of(jar).getParent().resolveSibling("python").toString();
    }

    private static String arrivalSource() throws Failure {
        try (InputStream source = Expressions.class.getResourceAsStream("arrival.py")) {
            if (source == null) {
                throw damaged();
            }
            return new String(source.readAllBytes(), StandardCharsets.UTF_8);
        } catch (IOException error) {
            throw damaged();
        }
    }

    private static Failure damaged() {
        return new Failure("The saferepr plugin cannot read its own files. Install it again.");
    }
}
