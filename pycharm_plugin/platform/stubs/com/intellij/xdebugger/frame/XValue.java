package com.intellij.xdebugger.frame;

public abstract class XValue {
    public abstract void computePresentation(XValueNode node, XValuePlace place);
}
