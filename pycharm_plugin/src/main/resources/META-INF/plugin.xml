<idea-plugin>
  <id>saferepr.pycharm</id>
  <name>saferepr</name>
  <!-- The build adds <version>, from the Python package. -->
  <vendor>saferepr</vendor>
  <description><![CDATA[
    After a CUDA device-side assert in PyTorch: see every tensor in the Variables view, go to the
    line that caused the fault, and replay the selected frame on the CPU under the debugger.
  ]]></description>
  <idea-version since-build="253"/>

  <depends>com.intellij.modules.platform</depends>
  <depends>com.intellij.modules.python</depends>
  <depends>PythonCore</depends>

  <extensions defaultExtensionNs="com.intellij">
    <notificationGroup id="saferepr" displayType="BALLOON"/>
  </extensions>

  <projectListeners>
    <listener class="saferepr.pycharm.SessionStarts"
              topic="com.intellij.xdebugger.XDebuggerManagerListener"/>
  </projectListeners>

  <actions>
    <action id="saferepr.ReplayOnCpu" class="saferepr.pycharm.ReplayAction" text="Replay on CPU"
            description="Run the selected frame again on the CPU, and stop at the culprit"
            icon="/saferepr/pycharm/replay.svg">
      <add-to-group group-id="XDebugger.ToolWindow.TopToolbar3" anchor="last"/>
      <add-to-group group-id="XDebugger.ToolWindow.TopToolbar" anchor="last"/>
      <add-to-group group-id="XDebugger.Frames.Tree.Popup" anchor="last"/>
    </action>
  </actions>
</idea-plugin>
