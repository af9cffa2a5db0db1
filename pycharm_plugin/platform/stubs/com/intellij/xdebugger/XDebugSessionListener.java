package com.intellij.xdebugger;

public interface XDebugSessionListener {
    default void sessionPaused() {
    }

    default void sessionResumed() {
    }

    default void sessionStopped() {
    }

    default void stackFrameChanged() {
    }
}
