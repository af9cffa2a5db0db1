package saferepr.host;

import com.intellij.openapi.vfs.VirtualFile;
import java.io.File;

final class LocalFile extends VirtualFile {
    private final File file;

    LocalFile(File file) {
        this.file = file;
    }

    @Override
    public String getName() {
        return file.getName();
    }

    @Override
    public String toString() {
        return file.getPath();
    }
}
