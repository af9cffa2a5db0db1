package saferepr.pycharm;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** Reads what Python's json.dumps writes. The IDE's JSON libraries are not part of its API. */
final class Json {
    private final String text;
    private int at;

    private Json(String text) {
        this.text = text;
    }

    /** Throws IllegalArgumentException if the text is cut or is not JSON. */
    static Object parse(String text) {
        return new Json(text).value();
    }

    private Object value() {
        if (skip('{')) {
            Map<String, Object> object = new HashMap<>();
            while (!skip('}')) {
                expect('"');
                String key = string();
                expect(':');
                object.put(key, value());
                skip(',');
            }
            return object;
        }
        if (skip('[')) {
            List<Object> array = new ArrayList<>();
            while (!skip(']')) {
                array.add(value());
                skip(',');
            }
            return array;
        }
        return skip('"') ? string() : word();
    }

    private String string() {
        StringBuilder string = new StringBuilder();
        for (char next = next(); next != '"'; next = next()) {
            string.append(next == '\\' ? escaped(next()) : next);
        }
        return string.toString();
    }

    private char escaped(char letter) {
        if (letter == 'u') {
            return (char) Integer.parseInt(new String(new char[] {next(), next(), next(), next()}), 16);
        }
        int index = "bfnrt".indexOf(letter);
        return index < 0 ? letter : "\b\f\n\r\t".charAt(index);
    }

    private Object word() {
        int start = at;
        while (at < text.length() && ",]} ".indexOf(text.charAt(at)) < 0) {
            at++;
        }
        String word = text.substring(start, at);
        return switch (word) {
            case "null" -> null;
            case "true", "false" -> Boolean.valueOf(word);
            default -> Double.valueOf(word);
        };
    }

    private boolean skip(char wanted) {
        char next = next();
        while (Character.isWhitespace(next)) {
            next = next();
        }
        if (next != wanted) {
            at--;
        }
        return next == wanted;
    }

    private void expect(char wanted) {
        if (!skip(wanted)) {
            throw new IllegalArgumentException("no " + wanted + " at character " + at);
        }
    }

    private char next() {
        if (at == text.length()) {
            throw new IllegalArgumentException("it ends too early");
        }
        return text.charAt(at++);
    }
}
