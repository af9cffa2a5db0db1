package saferepr.pycharm;

import com.intellij.openapi.fileEditor.OpenFileDescriptor;
import com.intellij.openapi.project.Project;
import com.intellij.openapi.vfs.LocalFileSystem;
import com.intellij.openapi.vfs.VirtualFile;
import java.io.File;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;

/** Tells of each fault once, however many pauses follow it. */
final class FaultNotices {
    private static final String TITLE = "CUDA fault";
    private static final String NAN_TITLE = "NaN or infinity";
    private static final String LATE = "saferepr arrived after CUDA had started, too late to watch. "
        + "To get the culprit, the values and a replay, install saferepr in this interpreter, or "
        + "stop at a breakpoint between importing torch and the first CUDA call. Then debug again.";

    private final Project project;
    private final Notices notices;
    private final Runnable replay;
    private final Set<String> told = ConcurrentHashMap.newKeySet();

    FaultNotices(Project project, Notices notices, Runnable replay) {
        this.project = project;
        this.notices = notices;
        this.replay = replay;
    }

    void show(Answer status) {
        String headline = status.text("headline");
        Answer culprit = status.object("diagnosis").object("user");
        String file = culprit.text("file");
        int line = culprit.number("line");
        if (headline.isEmpty() || !told.add(headline + file + line)) {
            return;
        }
        Link replayLink = new Link(ReplayTask.TITLE, replay);
        if (!culprit.isEmpty()) {
            String place = new File(file).getName() + ":" + line + " in " + culprit.text("function");
            Link goTo = new Link("Go to Culprit", () -> Threads.inBackground(() -> open(file, line)));
            String kind = status.object("diagnosis").text("kind");
            // A replay on the CPU can tell nothing about devices or the GPU's memory.
            boolean needsGpu = kind.equals("device-mismatch") || kind.equals("out-of-memory");
            Link[] links = needsGpu ? new Link[] {goTo} : new Link[] {goTo, replayLink};
            notices.warn(kind.equals("non-finite") ? NAN_TITLE : TITLE, headline + "\n" + place, links);
        } else if (status.flag("late")) {
            notices.warn(TITLE, headline + "\n" + LATE);
        } else {
            notices.warn(TITLE, headline, replayLink);
        }
    }

    private void open(String path, int line) {
        VirtualFile file = LocalFileSystem.getInstance().refreshAndFindFileByIoFile(new File(path));
        if (file == null) {
            notices.warn(TITLE, "The culprit is at " + path + ":" + line
                + ", and there is no such file on this machine.");
        } else {
            Threads.onUi(project, () -> new OpenFileDescriptor(project, file, line - 1, 0).navigate(true));
        }
    }
}
