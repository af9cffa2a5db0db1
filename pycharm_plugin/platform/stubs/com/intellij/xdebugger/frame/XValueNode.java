package com.intellij.xdebugger.frame;

import com.intellij.xdebugger.frame.presentation.XValuePresentation;
import javax.swing.Icon;

public interface XValueNode {
    void setPresentation(Icon icon, String type, String value, boolean hasChildren);

    void setPresentation(Icon icon, XValuePresentation presentation, boolean hasChildren);

    void setFullValueEvaluator(XFullValueEvaluator evaluator);
}
