package saferepr.pycharm;

import com.intellij.openapi.actionSystem.AnAction;
import com.intellij.openapi.actionSystem.AnActionEvent;
import com.intellij.openapi.project.DumbAware;

/** A link under a notification. */
final class Link extends AnAction implements DumbAware {
    private final Runnable onClick;

    Link(String text, Runnable onClick) {
        super(text);
        this.onClick = onClick;
    }

    @Override
    public void actionPerformed(AnActionEvent event) {
        onClick.run();
    }
}
