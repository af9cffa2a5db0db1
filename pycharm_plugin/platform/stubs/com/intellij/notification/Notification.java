package com.intellij.notification;

import com.intellij.openapi.actionSystem.AnAction;
import com.intellij.openapi.project.Project;
import java.util.ArrayList;
import standin.StandIn;
import standin.Workbench;

public class Notification {
    private final Workbench.Balloon balloon;

    public Notification(String group, String title, String content, NotificationType type) {
        balloon = new Workbench.Balloon(group, title, content, type.name(), new ArrayList<>());
    }

    public Notification addAction(AnAction action) {
        balloon.links().add(action);
        return this;
    }

    public void notify(Project project) {
        StandIn.get(Workbench.class).show(balloon);
    }

    public void expire() {
        StandIn.get(Workbench.class).expire(balloon);
    }
}
