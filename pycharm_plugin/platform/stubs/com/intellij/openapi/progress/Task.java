package com.intellij.openapi.progress;

import com.intellij.openapi.project.Project;
import standin.StandIn;
import standin.Workbench;

public abstract class Task implements Progressive {
    public final void queue() {
        StandIn.get(Workbench.class).queue(this);
    }

    public void onFinished() {
    }

    public abstract static class Backgroundable extends Task {
        public Backgroundable(Project project, String title, boolean canBeCancelled) {
        }
    }
}
