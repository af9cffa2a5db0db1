package com.intellij.xdebugger.frame;

import com.intellij.xdebugger.XSourcePosition;
import com.intellij.xdebugger.evaluation.XDebuggerEvaluator;

public abstract class XStackFrame {
    public XDebuggerEvaluator getEvaluator() {
        return null;
    }

    public XSourcePosition getSourcePosition() {
        return null;
    }
}
