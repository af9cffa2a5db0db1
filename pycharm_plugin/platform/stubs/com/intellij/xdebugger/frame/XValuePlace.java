package com.intellij.xdebugger.frame;

public enum XValuePlace {
    TREE
}
