package com.jetbrains.python.run;

public class PythonRunConfiguration extends AbstractPythonRunConfiguration<PythonRunConfiguration> {
    public String standInScript = "";
    public String standInParameters = "";
    /** As a user's template may have it. */
    public boolean standInModuleMode = true;

    public void setScriptName(String script) {
        standInScript = script;
    }

    public void setScriptParameters(String parameters) {
        standInParameters = parameters;
    }

    public void setModuleMode(boolean moduleMode) {
        standInModuleMode = moduleMode;
    }
}
