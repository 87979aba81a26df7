package workload;

import java.util.Map;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.core.env.MapPropertySource;

/** Starts a Spring application around one listener, which reads {@code ${queue}}. */
final class SpringContext {
  private SpringContext() {}

  static AnnotationConfigApplicationContext start(
      Class<?> listener, String queue, Map<String, Object> beans) {
    var context = new AnnotationConfigApplicationContext();
    var properties = new MapPropertySource("options", Map.of("queue", queue));
    context.getEnvironment().getPropertySources().addFirst(properties);
    beans.forEach(context.getBeanFactory()::registerSingleton);
    context.register(listener);
    context.refresh();
    return context;
  }
}
