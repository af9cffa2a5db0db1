package saferepr.pycharm;

import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;

/** Tells of each replay's outcome, and of its end, once. */
final class ReplayNotices {
    private final Notices notices;
    private final Set<String> told = ConcurrentHashMap.newKeySet();

    ReplayNotices(Notices notices) {
        this.notices = notices;
    }

    void showOutcome(Answer result) {
        String text = result.text("summary") + "\n\n" + result.text("text");
        if (result.flag("is_good")) {
            notices.inform(ReplayTask.TITLE, text);
        } else {
            notices.warn(ReplayTask.TITLE, text);
        }
    }

    /** A replay that stops is asked itself, since with pydevd its stop takes the session. */
    void showAtStop(long process, Answer result) {
        if (!result.isEmpty() && told.add(process + " outcome")) {
            showOutcome(result);
        }
        String ending = result.text("ending");
        if (!ending.isEmpty() && told.add(process + " ending")) {
            notices.inform(ReplayTask.TITLE, ending + " Resume Program leaves it.");
        }
    }
}
