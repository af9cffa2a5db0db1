package com.intellij.xdebugger;

import com.intellij.openapi.vfs.VirtualFile;

public interface XSourcePosition {
    VirtualFile getFile();
}
