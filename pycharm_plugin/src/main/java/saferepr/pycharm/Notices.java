package saferepr.pycharm;

import com.intellij.notification.Notification;
import com.intellij.notification.NotificationType;
import com.intellij.openapi.project.Project;
import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;

/** One session's notifications. It takes plain text, and no other class makes HTML. */
final class Notices {
    private static final String GROUP = "saferepr";

    private final Project project;
    private final Queue<Notification> shown = new ConcurrentLinkedQueue<>();

    Notices(Project project) {
        this.project = project;
    }

    void inform(String title, String text, Link... links) {
        show(NotificationType.INFORMATION, title, text, links);
    }

    void warn(String title, String text, Link... links) {
        show(NotificationType.WARNING, title, text, links);
    }

    /** Their links would lead to a session that is gone. */
    void expire() {
        for (Notification next = shown.poll(); next != null; next = shown.poll()) {
            next.expire();
        }
    }

    private void show(NotificationType type, String title, String text, Link... links) {
        Notification notification = new Notification(GROUP, html(title), html(text), type);
        for (Link link : links) {
            notification.addAction(link);
        }
        shown.add(notification);
        notification.notify(project);
    }

    private static String html(String text) {
        return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
            .replace("\"", "&quot;").replace("  ", "&nbsp; ").replace("\n", "<br>");
    }
}
