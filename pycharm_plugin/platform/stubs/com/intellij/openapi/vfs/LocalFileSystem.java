package com.intellij.openapi.vfs;

import java.io.File;
import standin.StandIn;
import standin.Workbench;

public abstract class LocalFileSystem {
    public static LocalFileSystem getInstance() {
        return new LocalFileSystem() { };
    }

    public VirtualFile refreshAndFindFileByIoFile(File file) {
        return StandIn.get(Workbench.class).find(file);
    }
}
