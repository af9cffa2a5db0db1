package saferepr.host;

import com.intellij.execution.configurations.RunConfiguration;
import com.intellij.openapi.actionSystem.AnAction;
import com.intellij.openapi.progress.Task;
import com.intellij.openapi.vfs.VirtualFile;
import com.jetbrains.python.run.PythonRunConfiguration;
import java.io.File;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.stream.Collectors;
import standin.Workbench;

/** Tells the test what the user would see. */
final class Desk implements Workbench {
    private final IdeThreads threads;
    private final String jar;
    private final List<Balloon> balloons = new CopyOnWriteArrayList<>();
    private volatile boolean cancelled;
    private volatile RunConfiguration launched;

    Desk(IdeThreads threads, String jar) {
        this.threads = threads;
        this.jar = jar;
    }

    AnAction link(int balloon, String text) {
        return balloons.get(balloon).links().stream()
            .filter(link -> link.standInText.equals(text)).findFirst().orElseThrow();
    }

    void cancel() {
        cancelled = true;
    }

    RunConfiguration launched() {
        return launched;
    }

    @Override
    public String jarOf(Class<?> type) {
        return jar;
    }

    @Override
    public synchronized void show(Balloon balloon) {
        balloons.add(balloon);
        Wire.send("balloon", balloons.size() - 1, balloon.group(), balloon.title(), balloon.content(),
            balloon.links().stream().map(link -> link.standInText).collect(Collectors.joining("|")),
            balloon.type());
    }

    @Override
    public void expire(Balloon balloon) {
        Wire.send("expired", balloon.title());
    }

    @Override
    public void queue(Task task) {
        cancelled = false;
        Wire.send("task");
        threads.executeOnPooledThread(() -> {
            try {
                task.run(() -> cancelled);
            } finally {
                threads.invokeLater(task::onFinished);
            }
        });
    }

    @Override
    public VirtualFile find(File file) {
        threads.require(false, "refreshing a file");
        return file.isFile() ? new LocalFile(file) : null;
    }

    @Override
    public void open(VirtualFile file, int lineFromZero) {
        threads.require(true, "opening an editor");
        Wire.send("opened", file, lineFromZero + 1);
    }

    @Override
    public void debug(RunConfiguration configuration) {
        threads.require(true, "starting a session");
        launched = configuration;
        PythonRunConfiguration python = (PythonRunConfiguration) configuration;
        Wire.send("launched", python.standInUsesModuleSdk ? "the module's interpreter" : python.standInInterpreter,
            python.standInModuleMode ? "a module" : python.standInScript, python.standInParameters);
    }
}
