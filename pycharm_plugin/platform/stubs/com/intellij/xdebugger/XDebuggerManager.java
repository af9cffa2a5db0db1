package com.intellij.xdebugger;

import com.intellij.openapi.project.Project;
import standin.StandIn;

public abstract class XDebuggerManager {
    public static XDebuggerManager getInstance(Project project) {
        return StandIn.get(XDebuggerManager.class);
    }

    public abstract XDebugSession getCurrentSession();
}
