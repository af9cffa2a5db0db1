package com.intellij.util.execution;

public class ParametersListUtil {
    /** Not the IDE's quoting: a separator that no path has shows where the plugin put each word. */
    public static String join(String... parameters) {
        return String.join("\0", parameters);
    }
}
