package com.intellij.xdebugger;

public abstract class XDebugProcess {
    private final XDebugSession session;

    protected XDebugProcess(XDebugSession session) {
        this.session = session;
    }

    public final XDebugSession getSession() {
        return session;
    }
}
