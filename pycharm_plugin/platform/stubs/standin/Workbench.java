package standin;

import com.intellij.execution.configurations.RunConfiguration;
import com.intellij.openapi.actionSystem.AnAction;
import com.intellij.openapi.progress.Task;
import com.intellij.openapi.vfs.VirtualFile;
import java.io.File;
import java.util.List;

/** What the IDE would do behind the stubs' concrete methods. */
public interface Workbench {
    String jarOf(Class<?> type);

    void show(Balloon balloon);

    void expire(Balloon balloon);

    void queue(Task task);

    VirtualFile find(File file);

    void open(VirtualFile file, int lineFromZero);

    void debug(RunConfiguration configuration);

    record Balloon(String group, String title, String content, String type, List<AnAction> links) {
    }
}
