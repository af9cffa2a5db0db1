package com.intellij.execution;

import com.intellij.execution.configurations.ConfigurationType;
import com.intellij.execution.configurations.RunConfiguration;
import com.intellij.openapi.project.Project;
import com.jetbrains.python.run.PythonRunConfiguration;

public abstract class RunManager {
    public static RunManager getInstance(Project project) {
        return new RunManager() { };
    }

    public final RunnerAndConfigurationSettings createConfiguration(
            String name, Class<? extends ConfigurationType> type) {
        RunConfiguration configuration = new PythonRunConfiguration();
        return () -> configuration;
    }
}
