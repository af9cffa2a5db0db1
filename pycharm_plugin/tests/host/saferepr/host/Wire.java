package saferepr.host;

import java.net.URLDecoder;
import java.net.URLEncoder;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.List;
import java.util.stream.Collectors;

/** Lines of tab-separated, URL-encoded fields, to and from tests/host_process.py. */
final class Wire {
    private Wire() {
    }

    static synchronized void send(Object... fields) {
        System.out.println(Arrays.stream(fields)
            .map(field -> URLEncoder.encode(String.valueOf(field), StandardCharsets.UTF_8))
            .collect(Collectors.joining("\t")));
        System.out.flush();
    }

    static List<String> fieldsOf(String line) {
        return Arrays.stream(line.split("\t", -1))
            .map(field -> URLDecoder.decode(field, StandardCharsets.UTF_8)).toList();
    }
}
