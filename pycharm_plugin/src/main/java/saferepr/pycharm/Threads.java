package saferepr.pycharm;

import com.intellij.openapi.application.ApplicationManager;
import com.intellij.openapi.project.Project;

/** Hands work to the IDE's threads, without waiting for it. */
final class Threads {
    private Threads() {
    }

    static void inBackground(Runnable work) {
        ApplicationManager.getApplication().executeOnPooledThread(work);
    }

    static void onUi(Project project, Runnable work) {
        ApplicationManager.getApplication().invokeLater(() -> {
            if (project.isOpen()) {
                work.run();
            }
        });
    }
}
