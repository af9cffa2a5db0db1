package com.intellij.openapi.application;

import standin.StandIn;

public final class ApplicationManager {
    public static Application getApplication() {
        return StandIn.get(Application.class);
    }
}
