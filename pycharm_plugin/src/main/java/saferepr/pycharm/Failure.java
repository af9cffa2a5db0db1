package saferepr.pycharm;

/** Something could not be done. The message is plain text for the user. */
final class Failure extends Exception {
    private static final long serialVersionUID = 1L;

    Failure(String message) {
        super(message);
    }
}
