package com.intellij.openapi.application;

import java.util.concurrent.Future;

public interface Application {
    Future<?> executeOnPooledThread(Runnable work);

    void invokeLater(Runnable work);
}
