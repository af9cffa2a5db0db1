package com.intellij.xdebugger.frame;

public abstract class XFullValueEvaluator {
}
