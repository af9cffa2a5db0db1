package standin;

import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;

/** Where the stubs find the host's services. */
public final class StandIn {
    private static final Map<Class<?>, Object> SERVICES = new ConcurrentHashMap<>();

    private StandIn() {
    }

    public static <T> void put(Class<T> type, T service) {
        SERVICES.put(type, service);
    }

    public static <T> T get(Class<T> type) {
        return type.cast(SERVICES.get(type));
    }
}
