package com.intellij.openapi.fileEditor;

import com.intellij.openapi.project.Project;
import com.intellij.openapi.vfs.VirtualFile;
import standin.StandIn;
import standin.Workbench;

public class OpenFileDescriptor {
    private final VirtualFile file;
    private final int line;

    public OpenFileDescriptor(Project project, VirtualFile file, int line, int column) {
        this.file = file;
        this.line = line;
    }

    public void navigate(boolean requestFocus) {
        StandIn.get(Workbench.class).open(file, line);
    }
}
