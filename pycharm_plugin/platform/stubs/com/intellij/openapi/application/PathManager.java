package com.intellij.openapi.application;

import standin.StandIn;
import standin.Workbench;

public final class PathManager {
    public static String getJarPathForClass(Class<?> type) {
        return StandIn.get(Workbench.class).jarOf(type);
    }
}
