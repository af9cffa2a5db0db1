package com.intellij.openapi.actionSystem;

public final class Presentation {
    public boolean standInVisible = true;
    public boolean standInEnabled = true;

    public void setVisible(boolean visible) {
        standInVisible = visible;
    }

    public void setEnabled(boolean enabled) {
        standInEnabled = enabled;
    }
}
