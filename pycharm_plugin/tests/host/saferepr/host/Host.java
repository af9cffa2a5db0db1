package saferepr.host;

import com.intellij.execution.configurations.RunProfile;
import com.intellij.openapi.actionSystem.AnAction;
import com.intellij.openapi.actionSystem.AnActionEvent;
import com.intellij.openapi.application.Application;
import com.intellij.openapi.project.Project;
import com.intellij.xdebugger.XDebugProcess;
import com.intellij.xdebugger.XDebugSession;
import com.intellij.xdebugger.XDebuggerManager;
import com.intellij.xdebugger.XDebuggerManagerListener;
import com.jetbrains.python.run.PythonRunConfiguration;
import java.io.BufferedReader;
import java.io.File;
import java.io.InputStreamReader;
import java.net.URL;
import java.net.URLClassLoader;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import javax.xml.parsers.DocumentBuilderFactory;
import org.w3c.dom.Document;
import org.w3c.dom.Element;
import standin.StandIn;
import standin.Workbench;

/** Loads the built jar by its plugin.xml, and obeys the test's commands on standard input. */
public final class Host extends XDebuggerManager {
    static final Project PROJECT = () -> true;

    private final IdeThreads threads = new IdeThreads();
    private final Evaluations evaluations = new Evaluations(threads);
    private final Map<String, Session> sessions = new ConcurrentHashMap<>();
    private final Desk desk;
    private final XDebuggerManagerListener listener;
    private final AnAction action;
    private volatile Session current;

    private Host(String jar) throws Exception {
        desk = new Desk(threads, jar);
        StandIn.put(Application.class, threads);
        StandIn.put(Workbench.class, desk);
        StandIn.put(XDebuggerManager.class, this);
        List<URL> libraries = new ArrayList<>();
        for (File library : new File(jar).getParentFile().listFiles()) {
            libraries.add(library.toURI().toURL());
        }
        URLClassLoader loader = new URLClassLoader(libraries.toArray(URL[]::new));
        Document descriptor = DocumentBuilderFactory.newInstance().newDocumentBuilder()
            .parse(loader.getResourceAsStream("META-INF/plugin.xml"));
        listener = (XDebuggerManagerListener) create(loader, descriptor, "listener");
        action = (AnAction) create(loader, descriptor, "action");
    }

    public static void main(String[] arguments) throws Exception {
        Host host = new Host(arguments[0]);
        new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8)).lines()
            .map(Wire::fieldsOf).forEach(fields -> host.threads.invokeLater(() -> host.obey(fields)));
        System.exit(0);
    }

    @Override
    public XDebugSession getCurrentSession() {
        return current;
    }

    private static Object create(ClassLoader loader, Document descriptor, String tag) throws Exception {
        String name = ((Element) descriptor.getElementsByTagName(tag).item(0)).getAttribute("class");
        return loader.loadClass(name).getConstructor().newInstance();
    }

    /** All on the UI thread: the strictest place for the plugin's listeners. */
    private void obey(List<String> fields) {
        String id = fields.get(1);
        switch (fields.get(0)) {
            case "start" -> start(id, fields.get(2), fields.get(3));
            case "pause" -> sessions.get(id).pause(fields.get(2), fields.get(3));
            case "select" -> sessions.get(id).select(fields.get(2), fields.get(3));
            case "resume" -> sessions.get(id).resume();
            case "stop" -> sessions.get(id).stop();
            case "value" -> evaluations.end(id, fields.get(2), fields.get(3));
            case "update" -> update(eventIn(id));
            case "click" -> action.actionPerformed(eventIn(id));
            case "link" -> desk.link(Integer.parseInt(id), fields.get(2)).actionPerformed(eventIn(""));
            case "cancel" -> desk.cancel();
            case "settle" -> threads.whenIdle(() -> Wire.send("settled"));
            default -> throw new IllegalArgumentException(fields.toString());
        }
    }

    private void start(String id, String kind, String interpreter) {
        PythonRunConfiguration python = new PythonRunConfiguration();
        python.setUseModuleSdk(false);
        python.setSdkHome(interpreter);
        RunProfile profile = switch (kind) {
            case "python" -> python;
            case "launched" -> desk.launched();
            default -> new RunProfile() { };
        };
        current = new Session(id, profile, evaluations);
        sessions.put(id, current);
        listener.processStarted(new XDebugProcess(current) { });
    }

    /** With no id the event has no session, as outside the debugger's window. */
    private AnActionEvent eventIn(String id) {
        return new AnActionEvent(PROJECT, id.isEmpty() ? Map.of() : Map.of(XDebugSession.DATA_KEY, sessions.get(id)));
    }

    private void update(AnActionEvent event) {
        action.update(event);
        boolean enabled = event.getPresentation().standInEnabled;
        Wire.send("button", !event.getPresentation().standInVisible ? "hidden" : enabled ? "enabled" : "disabled");
    }
}
