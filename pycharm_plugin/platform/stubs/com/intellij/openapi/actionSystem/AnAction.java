package com.intellij.openapi.actionSystem;

public abstract class AnAction {
    public final String standInText;

    public AnAction() {
        this("");
    }

    public AnAction(String text) {
        standInText = text;
    }

    public ActionUpdateThread getActionUpdateThread() {
        return ActionUpdateThread.EDT;
    }

    public void update(AnActionEvent event) {
    }

    public abstract void actionPerformed(AnActionEvent event);
}
