package com.intellij.xdebugger;

public interface XDebuggerManagerListener {
    default void processStarted(XDebugProcess process) {
    }
}
