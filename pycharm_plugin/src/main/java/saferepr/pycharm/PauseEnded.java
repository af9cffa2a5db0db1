package saferepr.pycharm;

/** The program went on, or the debugger turned to another process. Nothing is wrong. */
final class PauseEnded extends Exception {
    private static final long serialVersionUID = 1L;
}
