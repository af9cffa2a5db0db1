package saferepr.pycharm;

import com.intellij.execution.ProgramRunnerUtil;
import com.intellij.execution.RunManager;
import com.intellij.execution.RunnerAndConfigurationSettings;
import com.intellij.execution.configurations.RunProfile;
import com.intellij.execution.executors.DefaultDebugExecutor;
import com.intellij.openapi.project.Project;
import com.intellij.util.execution.ParametersListUtil;
import com.intellij.xdebugger.XDebugSession;
import com.jetbrains.python.run.AbstractPythonRunConfiguration;
import com.jetbrains.python.run.PythonConfigurationType;
import com.jetbrains.python.run.PythonRunConfiguration;
import java.io.File;
import java.util.Collections;
import java.util.IdentityHashMap;
import java.util.Map;

/** A debug session of its own on a fault file, for when a replay's child cannot attach. */
final class SecondSession {
    private static final Map<RunProfile, File> FAULT_FILES =
        Collections.synchronizedMap(new IdentityHashMap<>());

    private SecondSession() {
    }

    /** Takes the answer to {@code save}. Touches the disk, so never on the UI thread. */
    static void start(XDebugSession first, Answer saved) throws Failure {
        File file = new File(saved.text("file"));
        // The name is checked because the file will be deleted, on the word of another process.
        if (!file.isFile() || !file.getName().matches("saferepr-.*\\.fault")) {
            throw new Failure("The replay cannot attach to this session, and its fault file is on "
                + "another machine. There, run saferepr replay --pdb on " + saved.text("file"));
        }
        file.deleteOnExit();
        Threads.onUi(first.getProject(), () -> launch(first, saved, file));
    }

    static void ended(RunProfile profile) {
        File file = FAULT_FILES.remove(profile);
        if (file != null) {
            Threads.inBackground(file::delete);
        }
    }

    private static void launch(XDebugSession first, Answer saved, File file) {
        Project project = first.getProject();
        // Never added to the project, so that the user's own configuration stays selected.
        RunnerAndConfigurationSettings settings = RunManager.getInstance(project)
            .createConfiguration(ReplayTask.TITLE, PythonConfigurationType.class);
        PythonRunConfiguration replay = (PythonRunConfiguration) settings.getConfiguration();
        if (first.getRunProfile() instanceof AbstractPythonRunConfiguration<?> original) {
            AbstractPythonRunConfiguration.copyParams(original, replay);
        } else {
            replay.setUseModuleSdk(false);
            replay.setSdkHome(saved.text("python"));
        }
        replay.setModuleMode(false);
        replay.setScriptName(saved.text("program"));
        replay.setScriptParameters(ParametersListUtil.join("replay", file.getPath()));
        FAULT_FILES.put(replay, file);
        ProgramRunnerUtil.executeConfiguration(settings, DefaultDebugExecutor.getDebugExecutorInstance());
    }
}
