package com.intellij.openapi.actionSystem;

import com.intellij.openapi.project.Project;
import java.util.Map;

public class AnActionEvent {
    private final Project project;
    private final Map<DataKey<?>, Object> data;
    private final Presentation presentation = new Presentation();

    public AnActionEvent(Project project, Map<DataKey<?>, Object> data) {
        this.project = project;
        this.data = data;
    }

    @SuppressWarnings("unchecked")
    public final <T> T getData(DataKey<T> key) {
        return (T) data.get(key);
    }

    public final Project getProject() {
        return project;
    }

    public final Presentation getPresentation() {
        return presentation;
    }
}
