package com.jetbrains.python.run;

import com.intellij.execution.configurations.ConfigurationType;

public final class PythonConfigurationType implements ConfigurationType {
}
