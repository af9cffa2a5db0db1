package saferepr.pycharm;

import com.google.gson.Gson;
import com.google.gson.JsonParseException;
import java.nio.charset.StandardCharsets;
import java.util.Base64;
import java.util.Map;

/** A JSON object from saferepr. A key that is null reads as empty. */
record Answer(Map<?, ?> values) {
    static Answer decode(String base64) throws Failure {
        Answer answer;
        try {
            String json = new String(Base64.getDecoder().decode(base64), StandardCharsets.UTF_8);
            answer = of(new Gson().fromJson(json, Object.class));
        } catch (IllegalArgumentException | JsonParseException error) {
            throw new Failure("saferepr's answer was damaged on the way: " + error.getMessage());
        }
        if (!answer.text("failure").isEmpty()) {
            throw new Failure(answer.text("failure"));
        }
        return answer;
    }

    private static Answer of(Object value) {
        return new Answer(value instanceof Map<?, ?> map ? map : Map.of());
    }

    boolean isEmpty() {
        return values.isEmpty();
    }

    Answer object(String key) {
        return of(values.get(key));
    }

    String text(String key) {
        return values.get(key) instanceof String text ? text : "";
    }

    int number(String key) {
        return values.get(key) instanceof Number number ? number.intValue() : 0;
    }

    boolean flag(String key) {
        return Boolean.TRUE.equals(values.get(key));
    }
}
