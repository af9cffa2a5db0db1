package com.intellij.xdebugger;

import com.intellij.execution.configurations.RunProfile;
import com.intellij.openapi.actionSystem.DataKey;
import com.intellij.openapi.project.Project;
import com.intellij.xdebugger.frame.XStackFrame;

public interface XDebugSession {
    DataKey<XDebugSession> DATA_KEY = new DataKey<>();

    void addSessionListener(XDebugSessionListener listener);

    XStackFrame getCurrentStackFrame();

    Project getProject();

    RunProfile getRunProfile();

    boolean isSuspended();

    void rebuildViews();
}
