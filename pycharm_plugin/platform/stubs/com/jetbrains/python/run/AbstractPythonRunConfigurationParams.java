package com.jetbrains.python.run;

public interface AbstractPythonRunConfigurationParams {
}
