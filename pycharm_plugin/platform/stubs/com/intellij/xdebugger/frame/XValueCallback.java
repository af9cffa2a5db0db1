package com.intellij.xdebugger.frame;

public interface XValueCallback {
    void errorOccurred(String message);
}
