package com.jetbrains.python.run;

import com.intellij.execution.configurations.RunConfiguration;

public abstract class AbstractPythonRunConfiguration<T extends AbstractPythonRunConfiguration<T>>
        implements RunConfiguration, AbstractPythonRunConfigurationParams {
    public String standInInterpreter = "";
    public boolean standInUsesModuleSdk = true;

    public static void copyParams(
            AbstractPythonRunConfigurationParams source, AbstractPythonRunConfigurationParams target) {
        AbstractPythonRunConfiguration<?> from = (AbstractPythonRunConfiguration<?>) source;
        AbstractPythonRunConfiguration<?> to = (AbstractPythonRunConfiguration<?>) target;
        to.setSdkHome(from.standInInterpreter);
        to.setUseModuleSdk(from.standInUsesModuleSdk);
    }

    public void setSdkHome(String home) {
        standInInterpreter = home;
    }

    public void setUseModuleSdk(boolean useModuleSdk) {
        standInUsesModuleSdk = useModuleSdk;
    }
}
