package com.intellij.execution.executors;

import com.intellij.execution.Executor;

public class DefaultDebugExecutor extends Executor {
    public static Executor getDebugExecutorInstance() {
        return new DefaultDebugExecutor();
    }
}
