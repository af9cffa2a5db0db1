package com.intellij.execution;

import standin.StandIn;
import standin.Workbench;

public final class ProgramRunnerUtil {
    public static void executeConfiguration(RunnerAndConfigurationSettings settings, Executor executor) {
        StandIn.get(Workbench.class).debug(settings.getConfiguration());
    }
}
